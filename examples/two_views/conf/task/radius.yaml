_target_: parts.Radius
