"""cifar_resnet.py with whole batches augmented at once, channels_last and a fused optimizer."""

import torch
import torch.nn.functional as F
from cifar_resnet import BATCH_SIZE, MEAN, STD, Cifar, parse, resnet
from images import DEVICE, part, report, shuffled, train_epoch


class Batches:
    def __init__(self, args):
        data = Cifar(args.data)
        self.padded = F.pad(torch.from_numpy(data.data), (0, 0, 4, 4, 4, 4)).to(DEVICE)
        self.labels = torch.tensor(data.targets)
        self.order = shuffled(part(data, args.samples).indices, BATCH_SIZE, args)
        self.mean, self.std = (255 * torch.tensor(each, device=DEVICE) for each in (MEAN, STD))

    def __len__(self):
        return len(self.order)

    def __iter__(self):
        for chosen in self.order:
            rows, columns = torch.randint(9, (2, len(chosen), 1)) + torch.arange(32)
            columns = torch.where(torch.rand(len(chosen), 1) < 0.5, columns.flip(1), columns)
            crops = self.padded[chosen[:, None, None], rows[:, :, None], columns[:, None]]
            yield ((crops - self.mean) / self.std).permute(0, 3, 1, 2), self.labels[chosen]


args = parse()
model, loader = resnet(args).to(memory_format=torch.channels_last), Batches(args)
optimizer = torch.optim.SGD(model.parameters(), 0.02, momentum=0.9, weight_decay=5e-4, fused=True)
report([train_epoch(model, loader, optimizer) for _ in range(args.epochs)])
