# Skip Tuning for the pocket model, to try the code. Its rate was not searched for.
DATALOADER:
  TRAIN_X:
    BATCH_SIZE: 8
  TEST:
    BATCH_SIZE: 100
  NUM_WORKERS: 0

INPUT:
  TRANSFORMS: [random_resized_crop, normalize]
  RRCROP_SCALE: [0.8, 1.0]

TRAIN:
  PRINT_FREQ: 100

MODEL:
  BACKBONE:
    NAME: pocket

OPTIM:
  NAME: sgd
  LR: 0.0001
  MAX_EPOCH: 20
  LR_SCHEDULER: cosine
  WARMUP_EPOCH: 1
  WARMUP_TYPE: constant
  WARMUP_CONS_LR: 1.0e-06

TRAINER:
  SKIP:
    START_LAYER: 2
