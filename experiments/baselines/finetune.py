"""MME and CDAC with SLA, the way research code runs them: eager float32, every image decoded and
augmented by Pillow each time it is drawn, and separate sweeps for evaluation and for centres."""

import random

import timm
import torch
from PIL import Image, ImageDraw, ImageEnhance, ImageOps
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, RandomSampler
from torchvision import transforms as T

BATCH = 24
TO_INPUT = T.Compose([T.ToTensor(), T.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))])
CROP = T.Compose([T.Resize((256, 256)), T.RandomHorizontalFlip(), T.RandomCrop(224)])


def affine(image, *coefficients):
    return image.transform(image.size, Image.Transform.AFFINE, coefficients)


def enhancer(kind):
    return lambda image, m: kind(image).enhance(0.05 + 0.09 * abs(m))


OPERATIONS = [
    lambda image, m: image,
    lambda image, m: ImageOps.autocontrast(image),
    lambda image, m: ImageOps.equalize(image),
    *map(enhancer, (ImageEnhance.Brightness, ImageEnhance.Color)),
    *map(enhancer, (ImageEnhance.Contrast, ImageEnhance.Sharpness)),
    lambda image, m: ImageOps.posterize(image, 4 + int(0.4 * abs(m))),
    lambda image, m: ImageOps.solarize(image, 256 - int(25.6 * abs(m))),
    lambda image, m: image.rotate(3 * m),
    lambda image, m: affine(image, 1, 0.03 * m, 0, 0, 1, 0),
    lambda image, m: affine(image, 1, 0, 0, 0.03 * m, 1, 0),
    lambda image, m: affine(image, 1, 0, int(6.72 * m), 0, 1, 0),
    lambda image, m: affine(image, 1, 0, 0, 0, 1, int(6.72 * m)),
]


def plain(image):
    return image.resize((224, 224), Image.Resampling.BILINEAR)


def augment_strong(image):
    image = CROP(image)
    for operation in random.choices(OPERATIONS, k=2):
        if random.random() < 0.5:
            image = operation(image, random.randint(1, 9) * random.choice((-1, 1)))
    x, y = random.randrange(208), random.randrange(208)
    ImageDraw.Draw(image).rectangle((x, y, x + 15, y + 15), fill=(127, 127, 127))
    return image


class Images(torch.utils.data.Dataset):
    def __init__(self, items, views):
        self.items, self.views = items, views

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        path, label = self.items[index]
        image = Image.open(path).convert("RGB")
        return [TO_INPUT(view(image)) for view in self.views], label


class Baseline:
    """The sets are lists of (path, label)."""

    def __init__(self, method, source, labeled, unlabeled, classes, device, workers):
        self.method, self.classes, self.device = method, classes, device
        self.backbone = timm.create_model("resnet34", num_classes=0).to(device)
        self.bottleneck = nn.Linear(512, 512).to(device)
        self.classifier = nn.Linear(512, classes, bias=False).to(device)
        head = [*self.bottleneck.parameters(), *self.classifier.parameters()]
        groups = [{"params": self.backbone.parameters(), "lr": 0.001}, {"params": head, "lr": 0.01}]
        self.optimizer = torch.optim.SGD(groups, momentum=0.9, nesterov=True, weight_decay=5e-4)
        self.centres = torch.randn(classes, 512, device=device)

        def loader(items, views, workers, **options):
            options |= {"num_workers": workers, "pin_memory": device.type == "cuda"}
            return DataLoader(Images(items, views), BATCH, **options)

        def endless(items, views, share):
            sampler = RandomSampler(items, num_samples=10**8)
            return iter(loader(items, views, round(share * workers), sampler=sampler))

        views = [CROP, augment_strong, augment_strong] if method == "cdac" else [CROP]
        share = 1 / (2 + len(views))  # of the workers, by the views that a stream makes
        self.source, self.labeled = (endless(items, [CROP], share) for items in (source, labeled))
        self.unlabeled = endless(unlabeled, views, share * len(views))
        self.whole_target = loader(unlabeled, [plain], workers, persistent_workers=workers > 0)

    def draw(self, stream):
        views, labels = next(stream)
        return [each.to(self.device, non_blocking=True) for each in (*views, labels)]

    def z(self, h, reverse=False):
        b = self.bottleneck(h)
        return F.normalize(2 * b.detach() - b if reverse else b) / 0.05

    def p(self, h, reverse=False):
        return self.classifier(self.z(h, reverse)).softmax(dim=1)

    def update(self, loss):
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()

    def iterate(self):
        (source, labels), (labeled, target_labels) = self.draw(self.source), self.draw(self.labeled)
        z = self.z(self.backbone(source))
        corrections = (-0.6 * torch.cdist(z.detach(), self.centres)).softmax(dim=1)
        targets = 0.7 * F.one_hot(labels, self.classes) + 0.3 * corrections
        loss = F.cross_entropy(self.classifier(z), targets)
        loss += F.cross_entropy(self.classifier(self.z(self.backbone(labeled))), target_labels)
        self.update(loss / 2)

        h = [self.backbone(view) for view in self.draw(self.unlabeled)[:-1]]
        p = self.p(h[0], reverse=True)
        if self.method == "mme":
            self.update(0.1 * (p * (p + 1e-10).log()).sum(dim=1).mean())
            return
        top = h[0].detach().topk(5).indices.sort().values
        similar = (top[:, None] == top).all(dim=2).float()
        q = (p @ self.p(h[1], reverse=True).T).clamp(max=1)
        loss = (similar * (q + 1e-7).log() + (1 - similar) * (1 - q + 1e-7).log()).mean()
        confidence, guesses = p.detach().max(dim=1)
        first, second = self.p(h[1]), self.p(h[2])
        pseudo = F.nll_loss((second + 1e-10).log(), guesses, reduction="none")
        self.update(loss + (pseudo * (confidence >= 0.95)).mean() + F.mse_loss(first, second))

    @torch.no_grad()
    def sweep(self):
        self.backbone.eval()
        z = torch.cat([self.z(self.backbone(x.to(self.device))) for (x,), _ in self.whole_target])
        self.backbone.train()
        return z, self.classifier(z).argmax(dim=1)

    def evaluate_and_build_centres(self):
        self.sweep()[1].cpu()
        z, predicted = self.sweep()
        members = F.one_hot(predicted, self.classes).float()
        self.centres = members.T @ z / members.sum(dim=0).clamp(min=1)[:, None]
