"""photos_cnn.py with a random crop first, so that a cache must keep each photo at its full size."""

from images import options
from photos_cnn import CENTRE, RESIZE, TO_TENSOR, fit, photos
from torchvision import transforms

SAMPLES, EPOCHS = 1000, 3

if __name__ == "__main__":
    args = options(SAMPLES, EPOCHS).parse_args()
    training = photos(args, "train", [transforms.RandomResizedCrop(64), *TO_TENSOR])
    fit(args, training, photos(args, "val", [RESIZE, *CENTRE]))
