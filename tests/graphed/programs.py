"""Seeded random PyTorch programs, full of views, aliases and in-place operators."""

import random

import torch


def program(seed, length=40, side=8):
    def run(*tensors):
        choose, values = random.Random(seed), list(tensors)

        def part():
            value, start = choose.choice(values), choose.randrange(side // 2 + 1)
            value = value.t() if choose.random() < 0.3 else value
            return value[start : start + side // 2]

        for _ in range(length):
            a, b = choose.choice(values), choose.choice(values)
            match choose.randrange(9):
                case 0:
                    values.append((a @ b).tanh())
                case 1:
                    values.append(a * 0.5 + b)
                case 2:
                    part().add_(part().clone(), alpha=0.25)
                case 3:
                    values.append(a.t())
                case 4:
                    part().sin_()
                case 5:
                    values.append(torch.cat([part(), part()]).sort(dim=0).values)
                case 6:
                    part().copy_(torch.full_like(part(), 0.125))
                case 7:
                    values.append(torch.cos(a, out=torch.empty(side, side, device=a.device)))
                case 8 if len(values) > len(tensors):
                    del values[choose.randrange(len(tensors), len(values))]
        return [value + 0 for value in values]

    return run
