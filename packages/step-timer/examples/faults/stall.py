"""Uploads its metrics every 15 steps, and waits for the answer."""

import toy

model = toy.Model()
optimizer = toy.optimizer_for(model)
for step, batch in enumerate(toy.loader(100), 1):
    model(batch).backward()
    toy.update(optimizer)
    if step % 15 == 0:
        toy.delay(0.15)
toy.finish()
