// Images: taking them from files, keeping them and showing them. A message holds only their ids and names.
import { button, element } from "./show.js";
import { get, newId, put, remove } from "./store.js";

export const IMAGE_TYPES = ["image/png", "image/jpeg", "image/webp", "image/gif"];
export const MOST_IMAGES = 16;
const MOST_MIB = 20;

// Those of this visit, in case the database can't keep them.
const urls = new Map();

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`${file.name} could not be read.`));
    reader.readAsDataURL(file);
  });
}

// Throws a sentence for the user if the file won't do.
export async function keepImage(file) {
  if (!IMAGE_TYPES.includes(file.type)) throw new Error(`${file.name} is not a PNG, JPEG, WebP or GIF image.`);
  if (file.size > MOST_MIB * 2 ** 20) throw new Error(`${file.name} is larger than ${MOST_MIB} MiB.`);
  const url = await dataUrl(file);
  const bitmap = await createImageBitmap(file).catch(() => null);
  if (!bitmap) throw new Error(`${file.name} is damaged.`);
  bitmap.close();
  const id = newId();
  urls.set(id, url);
  put("images", { id, url });
  return { id, name: file.name };
}

export function forgetImage({ id }) {
  urls.delete(id);
  remove("images", id);
}

export const urlOf = async ({ id }) => urls.get(id) ?? (await get("images", id))?.url ?? "";

export function thumbnail(image, onRemove) {
  const picture = Object.assign(element("img", ""), { alt: image.name, title: image.name });
  urlOf(image).then((url) => (picture.src = url));
  if (!onRemove) return element("span", "thumbnail", picture);
  const remover = Object.assign(button("×", onRemove), { ariaLabel: `Remove ${image.name}` });
  return element("span", "thumbnail", picture, remover);
}
