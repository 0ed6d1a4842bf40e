# KgCoOp: its authors' settings, with those that their scripts add.
DATALOADER:
  TRAIN_X:
    BATCH_SIZE: 128
  TEST:
    BATCH_SIZE: 100
  NUM_WORKERS: 8

INPUT:
  TRANSFORMS: [random_resized_crop, random_flip, normalize]

OPTIM:
  NAME: sgd
  LR: 0.002
  MAX_EPOCH: 100
  LR_SCHEDULER: cosine
  WARMUP_EPOCH: 1
  WARMUP_TYPE: constant
  WARMUP_CONS_LR: 1.0e-05

TRAINER:
  COOP:
    CTX_INIT: true
    N_CTX: 4
    W: 8.0
