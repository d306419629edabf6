"""The pure layer over the decoder: prefill, the one-token loop, beams and speculation."""
