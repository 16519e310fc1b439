"""Accumulates 4 batches for each update, and evaluates from a slow loader every 10 updates."""

import toy

model = toy.Model()
optimizer = toy.optimizer_for(model)
held_out = toy.loader(10, read_seconds=0.025)
for count, batch in enumerate(toy.loader(160), 1):
    model(batch).backward()
    if count % 4 == 0:
        toy.update(optimizer)
    if count % 40 == 0:
        model.eval()
        for batch in held_out:
            with toy.framework.no_grad():
                model(batch)
        model.train()
toy.finish()
