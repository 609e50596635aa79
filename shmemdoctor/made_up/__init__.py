"""Follows the values that the virtual GPU has made up, and decides whether the program depends on one.

    loss = fused_loss(x)                    # 1
    log.info("%d tokens", int(loss[1]))     # 2
    value = loss[0].item()                  # 3
    if value < best:                        # 4
        torch.save(weights, "best.pt")
    if value > 10:                          # 5
        loss = fused_loss(x.float())

1. The kernel does not run, so `tensors.marks` marks `loss`, and all that is derived from it, with that launch.
2. A number leaves a marked tensor, and `virtual_gpu.reads` asks `callers` and `flow` where it goes. It goes into a
   call, which `callees` looks up in the table of `libraries`: a logger only shows it. The read is harmless.
3. A float can report its own uses, so the program gets one of `floats`, which keeps the marks.
4. That float reports a comparison, which `flow` follows into the `if`. There `decisions` finds the code that would
   run either way, `callees` what each call in it may run, and `branches` what that does. It only writes a file, so the
   read passes.
5. Here `branches` finds a launch, so the read decides. The program starts again, and line 1 is then interpreted.

What is not known to be harmless decides. Under pytest, `check_here` also lets a read pass that can only fail the test.
`timed` follows another kind of made-up value: the winner of a tuning in which nothing was timed.
"""
