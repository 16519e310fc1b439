"""CRC-64/NVME of tensors: on host threads, on a GPU, and across the shards of a DTensor."""
