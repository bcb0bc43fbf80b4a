"""Writes stand-ins for NVIDIA's driver installer and cuBLAS wheel, laid out like the real ones.

The modules compile and load. They ask the kernel for the firmware and ciphers that the real ones need,
and register their devices. The libraries and firmware are text.
"""

import io
import sys
import tarfile
import zipfile
from pathlib import Path

LIBRARIES = [
    "cuda",
    "nvidia-ml",
    "nvidia-gpucomp",
    "nvidia-nvvm",
    "nvidia-ptxjitcompiler",
    "nvidia-pkcs11-openssl3",
]

# It takes `--extract-only --target DIR`.
INSTALLER = b"""#!/bin/sh
[ "$1 $2" = "--extract-only --target" ] && mkdir "$3" && tail -n +4 "$0" | tar -x -C "$3"
exit
"""

MAKEFILE = """\
modules:
\t$(MAKE) "CC=$(CC)" "LD=$(LD)" "OBJDUMP=$(OBJDUMP)" KBUILD_OUTPUT=$(SYSOUT) \\
\t    -C $(SYSSRC) M=$(CURDIR) ARCH=x86_64 modules
"""

KBUILD = """\
obj-m += $(addsuffix .o,$(NV_KERNEL_MODULES))
nvidia-y := nvidia/nv.o
nvidia-uvm-y := nvidia-uvm/uvm.o
"""

NVIDIA = """\
#include <crypto/aead.h>
#include <crypto/rng.h>
#include <linux/firmware.h>
#include <linux/fs.h>
#include <linux/module.h>
static const struct file_operations none = { .owner = THIS_MODULE };
static const char *const named[] = {
    "sha256", "sha384", "hmac(sha384)", "rsa", "ecdh-nist-p384", "ecdsa-nist-p384",
};
static int __init start(void) {
    const struct firmware *firmware;
    /* SEV-SNP's driver asks for this one too. */
    if (IS_ERR(crypto_alloc_aead("gcm(aes)", 0, 0)) || crypto_get_default_rng()) return -ENOKEY;
    for (int at = 0; at < ARRAY_SIZE(named); at++)
        if (!crypto_has_alg(named[at], 0, 0)) return -ENOPKG;
    return request_firmware(&firmware, "nvidia/580.0.1/gsp_ga10x.bin", NULL)
        ?: register_chrdev(195, "nvidia", &none);
}
module_init(start);
/* A path of the builder's would show here. */
const char *stand_in_source(void);
const char *stand_in_source(void) { return __FILE__; }
EXPORT_SYMBOL(stand_in_source);
MODULE_LICENSE("Dual MIT/GPL");
"""

UVM = """\
#include <linux/fs.h>
#include <linux/module.h>
static const struct file_operations none = { .owner = THIS_MODULE };
const char *stand_in_source(void);
static int __init start(void) {
    return stand_in_source() && register_chrdev(0, "nvidia-uvm", &none) > 0 ? 0 : -ENODEV;
}
module_init(start);
MODULE_LICENSE("Dual MIT/GPL");
"""


def driver(version: str) -> bytes:
    files = {
        # Enough blocks for a hash tree of two levels.
        "firmware/gsp_ga10x.bin": "stand-in firmware\n" * 50_000,
        "kernel/Makefile": "$(error these are the closed modules)\n",
        "kernel-open/Makefile": MAKEFILE,
        "kernel-open/Kbuild": KBUILD,
        "kernel-open/nvidia/nv.c": NVIDIA,
        "kernel-open/nvidia-uvm/uvm.c": UVM,
        f"libnvidia-glcore.so.{version}": "not for computing\n",
    }
    for name in LIBRARIES:
        files[f"lib{name}.so.{version}"] = f"64-bit {name}\n"
        files[f"32/lib{name}.so.{version}"] = f"32-bit {name}\n"
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        for name, text in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(text)
            archive.addfile(entry, io.BytesIO(text.encode()))
    return packed.getvalue()


def main() -> None:
    out = Path(sys.argv[1])
    out.mkdir(parents=True)
    (out / "driver.run").write_bytes(INSTALLER + driver("580.0.1"))
    (out / "old-driver.tar").write_bytes(driver("550.0.1"))
    with zipfile.ZipFile(out / "cublas.whl", "w") as wheel:
        for name in ["libcublas.so.13", "libcublasLt.so.13"]:
            wheel.writestr(zipfile.ZipInfo(f"nvidia/cu13/lib/{name}"), f"stand-in {name}\n")


if __name__ == "__main__":
    main()
