"""Saves to slow storage every 20 steps."""

import io

import toy


class RemoteFile(io.BytesIO):
    def write(self, data):
        if self.tell() == 0:
            toy.delay(0.25)
        return super().write(data)


model = toy.Model()
optimizer = toy.optimizer_for(model)
for step, batch in enumerate(toy.loader(80), 1):
    model(batch).backward()
    toy.update(optimizer)
    if step % 20 == 0:
        toy.framework.save(model.state_dict(), RemoteFile())
toy.finish()
