"""torchao: int8 training through a custom operator, weights in a tensor subclass, and a blockwise fp8 product."""

import torch
from torchao.kernel.blockwise_quantization import (
    blockwise_fp8_gemm,
    fp8_blockwise_act_quant,
    fp8_blockwise_weight_quant,
)
from torchao.prototype.quantized_training import Int8MixedPrecisionTrainingConfig
from torchao.quantization import Int8WeightOnlyConfig, quantize_

model = torch.nn.Sequential(torch.nn.Linear(1024, 2048), torch.nn.Linear(2048, 1024)).to("cuda", torch.bfloat16)
quantize_(model, Int8MixedPrecisionTrainingConfig(module_swap=True))
optimizer = torch.optim.AdamW(model.parameters())
inputs = torch.randn(512, 1024, device="cuda", dtype=torch.bfloat16)
model(inputs).sum().backward()
optimizer.step()

layer = torch.nn.Linear(1024, 1024, dtype=torch.bfloat16)
quantize_(layer, Int8WeightOnlyConfig())
inputs = layer.cuda()(inputs).detach()

weight = torch.randn(2048, 1024, device="cuda", dtype=torch.bfloat16)
blockwise_fp8_gemm(*fp8_blockwise_act_quant(inputs), *fp8_blockwise_weight_quant(weight))
