_target_: parts.WithReplacement
