"""photos_cnn.py with each photo decoded and resized once."""

from images import options
from photos_cnn import AUGMENT, CENTRE, RESIZE, SAMPLES, fit, photos
from torch.utils.data import Dataset
from torchvision import transforms


class Resized(Dataset):
    def __init__(self, args, split, steps):
        small = photos(args, split, [RESIZE])
        self.samples = [small[index] for index in range(len(small))]
        self.transform = transforms.Compose(steps)

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        image, label = self.samples[index]
        return self.transform(image), label


args = options(SAMPLES).parse_args()
fit(args, Resized(args, "train", AUGMENT), Resized(args, "val", CENTRE))
