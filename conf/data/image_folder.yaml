# Images at path/CLASS/*.
_target_: lightning_pastacc.experiments.folders.image_folder
path: ???
test_path: null  # a quarter of the images under path
size: 64
