"""What runs inside the probe process: capture, measure, prove. Only this and `runtime` import torch or triton."""
