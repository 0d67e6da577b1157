import js from "@eslint/js";

// tsc knows the globals of browsers and of Node, and reports undefined names itself.
export default [js.configs.recommended, { rules: { "no-undef": "off", eqeqeq: "error", "prefer-const": "error" } }];
