"""Each forward pass takes a little longer than the one before."""

import itertools

import toy

calls = itertools.count()
model = toy.Model(meanwhile=lambda: toy.delay(0.00025 * next(calls)))
optimizer = toy.optimizer_for(model)
for batch in toy.loader(100):
    model(batch).backward()
    toy.update(optimizer)
toy.finish()
