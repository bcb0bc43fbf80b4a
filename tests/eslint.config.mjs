import js from "@eslint/js";
import globals from "globals";

const page = ["attestation/client/page/*"];

export default [
  js.configs.recommended,
  { ignores: page, languageOptions: { globals: globals.nodeBuiltin } },
  { files: page, ignores: ["**/*.{ts,css,html,svg}"], languageOptions: { globals: globals.browser } },
];
