from runner.data.splits import Split  # TRANSITION


def closer_digests(splits: dict[str, Split]) -> dict[str, str]:
    return {name: found for name, split in splits.items() if (found := split.content_digest())}
