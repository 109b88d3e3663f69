"""What a capable user would write instead of fewshift: timm, Pillow and scikit-learn.

python probe.py fit SOURCE LABELS.csv UNLABELED OUT.npz
python probe.py predict OUT.npz IMAGES
"""

import csv
import sys
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from torchvision import transforms as T

BATCH = 16
MODEL = "vit_small_patch14_dinov2.lvd142m"
TO_INPUT = T.Compose(
    [
        T.Resize((224, 224), T.InterpolationMode.BICUBIC),
        T.ToTensor(),
        T.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    ]
)


def load_backbone():
    return timm.create_model(MODEL, pretrained=True, num_classes=0, img_size=224).eval()


@torch.inference_mode()
def features(backbone, paths):
    rows = []
    for start in range(0, len(paths), BATCH):
        images = [TO_INPUT(Image.open(path).convert("RGB")) for path in paths[start:][:BATCH]]
        rows.append(backbone(torch.stack(images)))
    return torch.nn.functional.normalize(torch.cat(rows)).numpy()


def images_in(folder):
    return sorted(Path(folder).rglob("*.jpg"))


def fit(source, labels, unlabeled, out):
    from sklearn.linear_model import LogisticRegression

    with open(labels) as file:
        rows = list(csv.DictReader(file))
    source, labeled = images_in(source), [Path(row["path"]) for row in rows]
    backbone, rest = load_backbone(), sorted(set(images_in(unlabeled)) - set(labeled))
    names = [path.parent.name for path in source] + [row["label"] for row in rows]
    weights = [1] * len(source) + [len(source) / len(labeled)] * len(labeled)
    probe = LogisticRegression(C=10, max_iter=1000)
    probe.fit(features(backbone, source + labeled), names, sample_weight=weights)
    np.savez(out, weight=probe.coef_, bias=probe.intercept_, classes=probe.classes_)
    return probe.predict(features(backbone, rest))


def predict(model, images, backbone=None):
    probe, found = np.load(model), features(backbone or load_backbone(), images_in(images))
    return probe["classes"][(found @ probe["weight"].T + probe["bias"]).argmax(axis=1)]


if __name__ == "__main__":
    print(*{"fit": fit, "predict": predict}[sys.argv[1]](*sys.argv[2:]), sep="\n")
