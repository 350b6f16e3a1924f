"""What text recipes share: files, tokenizers, backbones and token trees."""
