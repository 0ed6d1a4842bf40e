# Skip Tuning, few-shot: its authors' settings. The scripts add each data set's prompt and epochs.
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
  MAX_EPOCH: 40
  LR_SCHEDULER: cosine

TRAINER:
  SKIP:
    IMAGE_LR_MULT: 1.0
