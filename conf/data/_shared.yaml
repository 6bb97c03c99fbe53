# The keys that every data option has.
root: null         # where the files are
classes: null      # renames, merges or drops classes, as in {rose: roses, junk: null}
batch_size: 64     # of one optimizer step, over all ranks and micro-batches
eval_batch_size: null  # null: batch_size / trainer.accumulate, at most 128
workers: null      # loader processes for each rank; null chooses from the spare cores, the free memory and the work
image_size: null   # side in pixels; auto is the pretrained weights'; null keeps an in-memory set's own size
augment: basic     # none, basic (crop and flip, where the data allows), strong, randaugment, trivialaugment or augmix
val_fraction: 0.1  # held out of the training set when the data has no validation split
eval_subset: null  # validate on a fixed subset: a count, or a fraction below 1
