"""Decoding in CTranslate2, behind Hugging Face's `generate`."""
