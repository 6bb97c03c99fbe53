# The keys of detection sets that are read from your own files.
defaults: [_objects, _files, _self_]
drop_repeats: true  # except in COCO files, an object that is written twice for an image counts once
unlabelled: null    # what an image with no labels is: empty (it has no object), skip, or usual (as its format has it); null is usual, but refuses a set with many
