import argparse

from mylib import Product, pair

parser = argparse.ArgumentParser()
parser.add_argument("--batch-size", "--head", type=int, default=64)
Product.apply(*pair(max(64, parser.parse_args().batch_size))).sum().backward()
