// Shows under each of Bitfold's nodes the text that its last run returned.
import { app } from "../../scripts/app.js";

const LEAST_HEIGHT = 84;
const boxes = new WeakMap();

function addBox(node) {
  const box = document.createElement("textarea");
  box.className = "comfy-multiline-input bitfold-status";
  box.readOnly = true;
  // It is no input, so neither a prompt nor a saved workflow holds it.
  const widget = node.addDOMWidget("status", "bitfold-status", box, {
    serialize: false,
    getMinHeight: () => LEAST_HEIGHT,
  });
  widget.serialize = false;
  node.setSize([node.size[0], Math.max(node.size[1], node.computeSize()[1])]);
  boxes.set(node, box);
  return box;
}

function show(node, output) {
  if (output?.text) (boxes.get(node) ?? addBox(node)).value = output.text.join("\n");
}

app.registerExtension({
  name: "Bitfold.status",
  beforeRegisterNodeDef(nodeType, nodeData) {
    if (nodeData.category !== "Bitfold") return;
    const onExecuted = nodeType.prototype.onExecuted;
    nodeType.prototype.onExecuted = function (output) {
      onExecuted?.apply(this, arguments);
      show(this, output);
    };
  },
});
