# 2SFS for the pocket model, to try the code. Its rate was not searched for.
DATALOADER:
  TRAIN_X:
    BATCH_SIZE: 16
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
  NAME: adamw
  WEIGHT_DECAY: 0.01
  MAX_EPOCH: 0
  LR: 0.003

TRAINER:
  TWOSTAGE:
    N_ITERS: 10
