// The service's messages name the fields of a spec. On the pages, those are the form's controls.

const CONTROLS = {
  target: "Target", shapes: "Shape", dims: "Size limits", min: "Smallest", typical: "Typical", max: "Largest",
  precision: "Precision", tuning: "Tuning", seconds: "Budget in seconds", trials: "Trials", workers: "Workers",
  verify: "Verification", weights: "Weights", inputs: "Sample inputs", labels: "Labels",
  calibration: "Calibration samples", accuracy: "Accuracy", keep_precision: "Keep in float",
  libraries: "May call cuBLASLt and cuDNN", dump_ir: "Keep the IR after each stage",
};
const OPTIONS = { model: "As in the model", auto: "Where possible", require: "Wait for the hardware", off: "Off", separate: "In a file beside it" };
const FIELD = `(${Object.keys(CONTROLS).join("|")})`;
const control = (field) => `“${CONTROLS[field]}”`;
const option = (value) => `“${OPTIONS[value] ?? value}”`;

const PHRASES = [
  [/Give it in the spec: "shapes".*, say\./g, "Type it under “Shape”, such as: batch, 3, 224, 224."],
  [/Build with "tuning": \{"seconds": (\d+)\}/g, "Set “Tuning” to “Tune kernels”, with a budget of $1 seconds"],
  [/ \(--calibration FILE\)/g, ""],
  [/"libraries": false/g, `${control("libraries")} turned off`],
  [/The spec has "verify": "off"/g, "“Verification” was set to “Off”"],
  [new RegExp(`"${FIELD}" to "(\\w+)"`, "g"), (_, field, value) => `${control(field)} to ${option(value)}`],
  [new RegExp(`(?:[Tt]he spec's )?\`${FIELD}\``, "g"), (_, field) => control(field)],
  // Where validation found a fault, as in "spec.tuning.seconds: ".
  [new RegExp(`(?<=^|; )(?:spec\\.(?:tuning\\.)?)?${FIELD}(?:\\.([^.:]+)[^:]*)?: `, "g"),
    (_, field, name) => `${control(field)}${name ? `, for ${name}` : ""}: `],
  [/\b([Tt]he) spec\b/g, "$1 form"],
  [/`tensorkiln targets` lists/g, "The list under “Target” has"],
  [/; \/docs describes every field/g, ", and compile again"],
  [/Send those files together with the model/g, "Drop those files here too"],
];

export const inFormWords = (text) => text && PHRASES.reduce((said, phrase) => said.replace(...phrase), text);

export const forForm = ({ detail, message, fix }) => ({ detail: inFormWords(detail ?? message), fix: inFormWords(fix) });
