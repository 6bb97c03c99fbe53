group_by_aspect: false  # batch images of like shape together (detection)
