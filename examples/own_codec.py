"""A codec of one's own: fedcore simulate --codec examples/own_codec.py:Thousandths"""

import numpy as np

from fedcore.compression import Codec, joined


class Thousandths(Codec):
    feedback = True  # what is rounded off or cut off goes into the site's next update

    def encode(self, values, random):  # float32 in, bytes out
        return joined((1000 * values).round().clip(-127, 127).astype(np.int8))

    def decode(self, reader, size):
        return reader.last(np.int8, size) / np.float32(1000)
