"""Prints the RTMR1 and RTMR2 that follow from what the firmware and kernel told an emulated TPM.

Under TDX the same events go to RTMRs: those of PCRs 2 to 6 to RTMR1, with one separator in place
of five, and those of PCRs 8 to 15 to RTMR2. The argument is swtpm's log at level 20. With
`--list` after it, this prints each event's PCR and digest instead.
"""

import hashlib
import re
import sys
from pathlib import Path

PCR_EXTEND = bytes.fromhex("00000182")
SHA384 = 0x0C
DIGEST_SIZES = {0x04: 20, 0x0B: 32, SHA384: 48, 0x0D: 64}
# Debian's kernel has IMA, and ours does not.
IMA_PCR = 10
SEPARATOR = hashlib.sha384(bytes(4)).digest()


def sha384_of(command: bytes) -> bytes:
    digests = command[22 + int.from_bytes(command[14:18]) :]
    while (algorithm := int.from_bytes(digests[:2])) != SHA384:
        digests = digests[2 + DIGEST_SIZES[algorithm] :]
    return digests[2:50]


def extensions(log: str) -> list[tuple[int, bytes]]:
    dumps = re.findall(r"SWTPM_IO_Read: length \d+\n((?: *(?:[0-9A-F]{2} +)+\n)+)", log)
    commands = [command for command in map(bytes.fromhex, dumps) if command[6:10] == PCR_EXTEND]
    return [(int.from_bytes(command[10:14]), sha384_of(command)) for command in commands]


def main() -> None:
    events, registers = extensions(Path(sys.argv[1]).read_text()), [bytes(48), bytes(48)]
    if "--list" in sys.argv:
        print(*(f"{pcr} {digest.hex()}" for pcr, digest in events), sep="\n")
        return
    for pcr, digest in events:
        if pcr in (0, 1, 7, IMA_PCR) or (digest == SEPARATOR and pcr != 2):
            continue
        index = int(pcr >= 8)
        registers[index] = hashlib.sha384(registers[index] + digest).digest()
    print(*(register.hex() for register in registers))


if __name__ == "__main__":
    main()
