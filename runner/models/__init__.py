"""Model builders. None of them downloads: a pretrained model only says where its weights are."""
