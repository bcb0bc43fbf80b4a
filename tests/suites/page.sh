# shellcheck shell=bash
# the proxy's page in headless Chromium, against the demo. SCREENSHOTS=DIR keeps a picture of each state

build
node_tools
debian_tools chromium chromium-headless-shell fonts-inter fonts-dejavu-core
export CHROMIUM=$TOOLS/chromium/usr/lib/chromium/chromium-headless-shell FONTCONFIG_FILE=$SCRATCH/fonts.conf
CHROMIUM_LIBRARIES=$(find "$TOOLS/chromium" -name '*.so*' -printf '%h\n' | sort -u | paste -sd:)
export CHROMIUM_LIBRARIES
cat >"$FONTCONFIG_FILE" <<END
<fontconfig>
  <dir>$TOOLS/chromium/usr/share/fonts</dir><cachedir>$SCRATCH/fonts</cachedir>
  <alias binding="same"><family>sans</family><prefer><family>Inter</family></prefer></alias>
  <alias binding="same"><family>monospace</family><prefer><family>DejaVu Sans Mono</family></prefer></alias>
</fontconfig>
END

node --test "$TOOLS/node/tests/page/markdown.test.mjs"
ANCHORITE=$ANCHORITE SCRATCH=$SCRATCH node "$TOOLS/node/tests/page/browser.test.mjs"
