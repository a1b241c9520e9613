import js from "@eslint/js";
import globals from "globals";

export default [
  js.configs.recommended,
  { files: ["**/*.mjs"], languageOptions: { globals: globals.node } },
  { files: ["**/assets/*.js"], languageOptions: { globals: globals.browser } },
  { files: ["**/engine/prelude.js"], languageOptions: { globals: { performance: "readonly" } } },
];
