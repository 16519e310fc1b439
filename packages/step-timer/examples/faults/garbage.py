"""Runs a full garbage collection every 10 steps, over a large index of the data."""

import gc

import toy

index = [[row] for row in range(2_000_000)]
model = toy.Model()
optimizer = toy.optimizer_for(model)
for step, batch in enumerate(toy.loader(150), 1):
    model(batch).backward()
    toy.update(optimizer)
    if toy.FAULT and step % 10 == 0:
        with toy.planted():
            gc.collect()
toy.finish()
