"""Each module renders a report in one format, through `render(report, view) -> str`."""
