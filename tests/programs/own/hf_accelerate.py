"""A plain training loop prepared by Hugging Face Accelerate, on CPU."""

import scaffold
import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from tiny_llama import make_model, make_rows
from torch.utils.data import DataLoader

parser = scaffold.make_parser(__doc__, ["loader_not_prepared", "loss_divided_by_world"])
parser.add_argument("--batch-size", type=int, default=4, help="per rank")
args = parser.parse_args()
accelerator = Accelerator(cpu=True)
bug = args.bug if accelerator.num_processes > 1 else None

set_seed(args.seed)
model = make_model()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
loader = DataLoader(make_rows(args.seed, masked_prompts=False), args.batch_size)
model, optimizer = accelerator.prepare(model, optimizer)
if bug != "loader_not_prepared":
    loader = accelerator.prepare(loader)
for batch in loader:
    optimizer.zero_grad()
    loss = model(**batch).loss
    accelerator.backward(loss / accelerator.num_processes if bug == "loss_divided_by_world" else loss)
    optimizer.step()
    accelerator.print(f"loss {accelerator.gather(loss.detach()).mean().item():.6f}")
accelerator.end_training()
