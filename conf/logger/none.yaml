# Only the run directory's own files.
{}
