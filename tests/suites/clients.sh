# shellcheck shell=bash
# SDKs and agent frameworks, curl, and the demo's own snippets

build
python_tools
node_tools
python tests/clients/through_the_demo.py "$ANCHORITE" "$SMALL" "$TOOLS/node/tests/clients"
