"""Holds the switches of the libraries that report to a service. Anything else that they try, the sandbox refuses."""

from shmemdoctor.protocol import Allowances

SWITCHES = {
    "Weights & Biases": {"WANDB_MODE": "disabled", "WANDB_ERROR_REPORTING": "false"},
    # With no address, MLflow writes to the working folder, which is in the layer.
    "MLflow": {
        "MLFLOW_TRACKING_URI": "",
        "MLFLOW_ALLOW_FILE_STORE": "true",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    },
    "Comet": {"COMET_AUTO_LOG_DISABLE": "1", "COMET_START_ONLINE": "0", "COMET_ERROR_TRACKING_ENABLE": "false"},
    "ClearML": {"CLEARML_OFFLINE_MODE": "1"},
    "Neptune": {"NEPTUNE_MODE": "offline"},
    "SwanLab": {"SWANLAB_MODE": "disabled"},
    "LangSmith": {"LANGSMITH_TRACING": "false", "LANGCHAIN_TRACING_V2": "false"},
    "OpenTelemetry": {"OTEL_SDK_DISABLED": "true"},
    "Sentry": {"SENTRY_DSN": ""},
    # Xet downloads with its own protocol, and plain HTTPS serves the same files.
    "Hugging Face": {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_XET": "1"},
    "Gradio": {"GRADIO_ANALYTICS_ENABLED": "False"},
    "Ray": {"RAY_USAGE_STATS_ENABLED": "0"},
    "vLLM": {"VLLM_NO_USAGE_STATS": "1"},
    "Others": {"DO_NOT_TRACK": "1"},
}


def switches_for(allowances: Allowances) -> dict[str, str]:
    switched_off = {name: value for switches in SWITCHES.values() for name, value in switches.items()}
    return {} if allowances.network else switched_off
