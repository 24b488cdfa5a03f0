batch_size: 64
embedding_size: 32
samples: 128

hydra:
  sweeper:
    params:
      batch_size: 64,128
      embedding_size: range(32,96,32)
