# The keys of sets that are read from your own files.
skip_unreadable: false  # leave out damaged or missing images, and count them
split_by: null          # what chooses the held-out images: content or path; null is content, or as init_from's run did
group_copies: true      # Roboflow's copies of one photograph stay on one side of a split that the runner makes
near_copies: true       # so do images that look nearly the same
group_column: auto      # and the rows of one patient, video or scene in a table: auto finds the column; or its name, or none
drop_leaks: true        # an image that is also scored is not trained on, and one that the weights trained on is not scored
