"""Source training: classifier, GAN and encoder."""
