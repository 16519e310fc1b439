"""Each batch takes a round trip to storage."""

import toy

model = toy.Model()
optimizer = toy.optimizer_for(model)
for batch in toy.loader(40, read_seconds=0.025):
    model(batch).backward()
    toy.update(optimizer)
toy.finish()
