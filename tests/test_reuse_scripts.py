"""Unmodified transfer-learning scripts give the same results under the knobs that skip work."""

import subprocess
import sys

SCRIPT = """
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
teacher = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(64, 3))
student = nn.Sequential(nn.Flatten(), nn.Linear(108, 8), nn.ReLU(), nn.Linear(8, 3))
teacher.eval()
optimizer = torch.optim.Adam(student[3].parameters(), 0.01)
loader = DataLoader(TensorDataset(torch.randn(14, 3, 6, 6)), 4, shuffle=True)
for epoch in range(5):
    if epoch == 3:
        optimizer.add_param_group({"params": student[1].parameters()})
        teacher.load_state_dict({k: v * 2 for k, v in teacher.state_dict().items()})
    for (images,) in loader:
        with torch.no_grad():
            target = teacher(images)
        optimizer.zero_grad()
        loss = F.mse_loss(student(images), target)
        loss.backward()
        optimizer.step()
    print(f"{loss.item():.4f}")
"""
# The plain run and the tuned one share a process, since importing torch is most of the time.
BOTH = """
import runpy, hotlap
runpy.run_path("job.py")
hotlap.use("frozen=cached,gradients=needed")
runpy.run_path("job.py")
"""


def test_distillation_into_a_head_that_thaws_later(tmp_path):
    (tmp_path / "job.py").write_text(SCRIPT)
    run = subprocess.run(
        [sys.executable, "-c", BOTH], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    losses = [float(line) for line in run.stdout.split()]
    assert len(losses) == 10
    assert all(abs(a - b) < 2e-4 for a, b in zip(losses[:5], losses[5:], strict=True))
    assert run.stderr.count("drops what it has cached") == 1
    assert "no effect" not in run.stderr and "lacks" not in run.stderr
