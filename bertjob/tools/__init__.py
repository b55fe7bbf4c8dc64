"""The commands that support pretraining. They read corpora, run directories and models; training never imports them."""
