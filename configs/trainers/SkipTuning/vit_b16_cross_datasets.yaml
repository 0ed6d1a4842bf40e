# Skip Tuning, for transfer: its authors' settings, with no prompt chosen for a target.
DATALOADER:
  TRAIN_X:
    BATCH_SIZE: 4
  TEST:
    BATCH_SIZE: 100
  NUM_WORKERS: 8

INPUT:
  TRANSFORMS: [random_resized_crop, random_flip, normalize]

OPTIM:
  NAME: sgd
  LR: 1.0e-05
  MAX_EPOCH: 20
  LR_SCHEDULER: cosine
  WARMUP_EPOCH: 1
  WARMUP_TYPE: constant
  WARMUP_CONS_LR: 1.0e-08

TRAINER:
  SKIP:
    IMAGE_LR_MULT: 0.1
