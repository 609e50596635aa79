"""What scripts do with a CUDA device, each asserting what a real one gives."""

WRAPPER = """
        class Wrapper(torch.Tensor):
            __torch_function__ = torch._C._disabled_torch_function_impl
            def __new__(cls, inner):
                wrapper = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype, device=inner.device)
                wrapper.inner = inner
                return wrapper
            @classmethod
            def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
                result = func(*(getattr(one, "inner", one) for one in args), **(kwargs or {}))
                return cls(result) if func in (torch.ops.aten.detach.default, torch.ops.aten._to_copy.default) else result
"""
IDIOMS = {
    "placement": """
        import copy, io, numpy
        x = torch.randn(8, 16, device="cuda")
        assert (str(x.device), str(x.cpu().device), str(torch.ones(2).device)) == ("cuda:0", "cpu", "cpu")
        assert x.is_cuda and not x.is_cpu and x.type() == "torch.cuda.FloatTensor" and x[:, 1:].data_ptr() % 16 == 4
        assert x.to("cuda") is x and x.cuda() is x and x.cpu().data_ptr() != x.data_ptr()
        assert not torch.from_numpy(numpy.ones(2)).is_cuda and not torch.zeros_like(x, device="cpu").is_cuda
        made = [x.new_ones(2), torch.tensor([1], device=0), torch.as_tensor(numpy.ones(2), device="cuda"),
                torch.ones(2).to(x), torch.ones(2).type_as(x), copy.deepcopy(x), torch.nn.functional.pad(x, (1, 1)),
                torch.nn.Linear(4, 4).cuda().weight, torch.nn.Linear(4, 4).to("cuda", torch.half).bias, x.new_tensor([1]),
                torch.nn.Linear(4, 4, device="meta").to_empty(device="cuda").weight, torch.tensor(2.0) * x]
        assert [one.is_cuda for one in made] == [True] * len(made), [one.is_cuda for one in made]
        assert not torch.empty(8, 16).copy_(x).is_cuda and isinstance(x, torch.cuda.FloatTensor)
        torch.save(x, saved := io.BytesIO())
        saved.seek(0)
        assert torch.load(saved, map_location="cuda").is_cuda
        assert str(torch.accelerator.current_accelerator()) == "cuda"
    """,
    "default_device": """
        with torch.device("cuda"):
            assert torch.ones(2).is_cuda and torch.nn.Linear(2, 2).weight.is_cuda
        assert not torch.ones(2).is_cuda
        torch.set_default_device("cuda")
        assert torch.arange(3).is_cuda and torch.tensor([1]).is_cuda and not torch.ones(1, device="cpu").is_cuda
        assert torch.get_default_device().type == "cuda"
    """,
    "autocast": """
        import torch.nn.functional as F
        x = torch.randn(8, 16, device="cuda", requires_grad=True)
        low = x.bfloat16()
        with torch.autocast("cuda", dtype=torch.bfloat16):
            narrow = [F.linear(x, x), x @ x.T, torch.einsum("ik,jk->ij", x, x), low.relu(), low + low,
                      F.scaled_dot_product_attention(x[None], x[None], x[None])]
            wide = [low.softmax(-1), F.layer_norm(low, (16,)), low.sum(), low.exp(), low**2, low.cumsum(0), low.norm(),
                    F.cross_entropy(low, torch.zeros(8, dtype=torch.long, device="cuda")), torch.addcmul(x, low, low),
                    torch.ones(2, 2) @ torch.ones(2, 2)]
            assert torch.is_autocast_enabled() and not torch.is_autocast_enabled("cpu")
            with torch.autocast("cuda", enabled=False):
                wide.append(x @ x.T)
        assert [one.dtype for one in narrow] == [torch.bfloat16] * len(narrow), [one.dtype for one in narrow]
        assert [one.dtype for one in wide] == [torch.float32] * len(wide), [one.dtype for one in wide]
        narrow[0].sum().backward()
        assert x.grad.dtype == torch.float32
        with torch.inference_mode(), torch.autocast("cuda"):
            assert F.linear(x, x).dtype == torch.float16 and F.linear(x, x).is_cuda
    """,
    "backward": """
        from torch.utils.checkpoint import checkpoint
        seen = []
        class Through(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                seen.append(x.is_cuda)
                return x.clone(), x.clone()
            @staticmethod
            def backward(ctx, used, unused):
                seen.extend([used.is_cuda, unused.is_cuda, torch.empty(1, device=used.device).is_cuda])
                return used
        x = torch.randn(64, device="cuda", requires_grad=True)
        first = lambda value: Through.apply(value)[0]
        first(x)[:3].sum().backward()
        first(x).cpu().sum().backward()
        assert torch.autograd.grad(first(x).sum(), x)[0].is_cuda
        for reentrant in (True, False):
            checkpoint(first, x, use_reentrant=reentrant).sum().backward()
        host = torch.ones(2, requires_grad=True)
        host.cuda().sum().backward()
        assert all(seen) and len(seen) > 15 and x.grad.is_cuda and not host.grad.is_cuda, seen
    """,
    "training": """
        class Copy(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: copied(x))
            backward = staticmethod(lambda ctx, gradient: copied(gradient.contiguous()))
        model = torch.nn.Linear(16, 16).cuda()
        optimizer, scaler, steps, losses = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler(init_scale=1), [], []
        optimizer.register_step_post_hook(lambda *_: steps.append(1))
        data = torch.utils.data.DataLoader(torch.randn(12, 16), batch_size=4, pin_memory=True, num_workers=1, multiprocessing_context="fork")
        for batch in data:
            assert batch.is_pinned()
            with torch.autocast("cuda"):
                loss = Copy.apply(model(batch.to("cuda", non_blocking=True))).pow(2).mean()
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
            losses.append(loss.item())
            print(loss, f"{loss:.3f} {float(loss.detach()):.2f}", sum(losses) / len(losses), scaler.get_scale())
        assert len(steps) == 3
    """,
    "streams": """
        stream, start, end = torch.cuda.Stream(), *(torch.cuda.Event(enable_timing=True) for _ in range(2))
        pinned = torch.ones(4, pin_memory=True)
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            start.record()
            x = pinned.to("cuda", non_blocking=True)
            x.record_stream(stream)
            end.record()
        torch.cuda.synchronize()
        assert start.elapsed_time(end) >= 0 and end.query() and stream.device.type == "cuda"
        assert pinned.is_pinned() and torch.ones(1).pin_memory().is_pinned() and not torch.ones(1).is_pinned()
        assert triton.testing.do_bench(lambda: x + 1) > 0
    """,
    "generators_and_threads": """
        from concurrent.futures import ThreadPoolExecutor
        draws = [torch.randn(4, device="cuda", generator=torch.Generator("cuda").manual_seed(1)) for _ in range(2)]
        assert draws[0].is_cuda and torch.equal(*draws) and torch.Generator("cuda").device.type == "cuda"
        assert isinstance(torch.default_generator, torch.Generator) and torch.Generator().device.type == "cpu"
        with torch.random.fork_rng():
            torch.manual_seed(0)
        assert ThreadPoolExecutor(1).submit(lambda: copied(torch.ones(64, device="cuda")).is_cuda).result()
    """,
    "custom_operators": """
        @torch.library.custom_op("mine::twice", mutates_args=(), device_types="cuda")
        def twice(x: torch.Tensor) -> torch.Tensor:
            assert x.is_cuda and torch.empty(1, device=x.device).is_cuda
            return copied(x) * 2
        twice.register_autograd(lambda ctx, gradient: twice(gradient.contiguous()))
        @torch.library.triton_op("mine::same", mutates_args=())
        def same(x: torch.Tensor) -> torch.Tensor:
            out = torch.empty_like(x)
            torch.library.wrap_triton(copy)[(1,)](x, out, 64, BLOCK=64)
            return out
        x = torch.ones(64, device="cuda", requires_grad=True)
        twice(x).sum().backward()
        assert x.grad.is_cuda and same(x.detach()).is_cuda
    """,
    "tensor_subclass": """
        class Mine(torch.Tensor):
            @classmethod
            def __torch_function__(cls, func, types, args=(), kwargs=None):
                if func is torch.relu:
                    plain = args[0].as_subclass(torch.Tensor)
                    assert plain.is_cuda
                    return copied(plain)
                return super().__torch_function__(func, types, args, kwargs)
        mine = torch.ones(64, device="cuda").as_subclass(Mine)
        assert torch.relu(mine).is_cuda and type(mine + 1) is Mine and (mine + 1).is_cuda
    """,
    "wrapper_subclass": WRAPPER
    + """
        weight = torch.nn.Parameter(Wrapper(torch.ones(64, device="cuda")))
        (weight * 2).sum().backward()
        assert weight.is_cuda and weight.grad.is_cuda
        moved = Wrapper(torch.ones(64)).cuda()
        assert moved.is_cuda and moved.inner.is_cuda and not moved.cpu().inner.is_cuda
    """,
    "saved_and_loaded": """
        import io, pickle
        x = torch.ones(4, device="cuda")
        torch.save([x, x.cpu()], saved := io.BytesIO())
        load = lambda **options: [one.is_cuda for one in torch.load(io.BytesIO(saved.getvalue()), **options)]
        assert load() == [True, False] and load(map_location="cpu") == [False, False]
        assert pickle.loads(pickle.dumps(x)).is_cuda
    """,
    "transforms": """
        def total(x):
            assert x.is_cuda
            return x.sum()
        x = torch.ones(2, 2, device="cuda")
        assert torch.vmap(total)(x).is_cuda and torch.func.grad(total)(x).is_cuda
        @torch.jit.script
        def ones_beside(x):
            return torch.ones(2, device=x.device)
        assert ones_beside(x).is_cuda and torch.jit.script(torch.nn.Linear(2, 2).cuda())(x).is_cuda
    """,
    "alignment": """
        if hasattr(torch.UntypedStorage, "_swap_data_ptr_"):
            tensors = [torch.full((size,), size, device="cuda") for size in (*range(1, 20), 1 << 16)]
            assert all(x[1:].storage_offset() == 1 and x.data_ptr() % 512 == 0 and x[-1] == len(x) for x in tensors)
    """,
    "cuda_backends": """
        from torch.nn.attention import SDPBackend, sdpa_kernel
        x = torch.randn(1, 2, 8, 16, device="cuda")
        with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
            assert torch.nn.functional.scaled_dot_product_attention(x, x, x).is_cuda
        assert torch.nn.LSTM(16, 4).cuda()(x[0])[0].is_cuda
        assert torch.nn.functional.one_hot(torch.tensor([1], device="cuda"), 3).tolist() == [[0, 1, 0]]
        stream = torch.Stream("cuda")
        stream.record_event(torch.Event()).synchronize()
        assert stream.device.type == "cuda" and isinstance(torch.cuda.current_stream(), torch.Stream)
        torch.set_default_tensor_type(torch.cuda.HalfTensor)
        assert torch.ones(1).type() == "torch.cuda.HalfTensor"
    """,
}
