"""The probe is the process that runs the user's program, on a virtual GPU or a real one, and examines its launches."""
