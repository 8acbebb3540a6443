// The browser's database. Images have a store of their own, so that saving a token does not write them again.
import { byId, setNotice } from "./show.js";

const STORES = ["chats", "drafts", "turns", "images"];

function settled(request) {
  return new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}

function warn(error) {
  const advice = "Export what you want to keep. If its storage is full, delete old chats.";
  setNotice(byId("unsaved"), `This browser could not save the chats (${error?.name ?? "error"}). ${advice}`);
}

async function open() {
  const request = indexedDB.open("deltafin", 1);
  request.onupgradeneeded = () => STORES.forEach((name) => request.result.createObjectStore(name, { keyPath: "id" }));
  return settled(request);
}

// Without one, the page still works until it is closed.
const database = await open().catch(warn);

function write(name, change) {
  if (!database) return;
  try {
    const transaction = database.transaction(name, "readwrite");
    transaction.onabort = () => warn(transaction.error);
    change(transaction.objectStore(name));
    // At once, so that a reload in the next moment loses nothing.
    transaction.commit();
  } catch (error) {
    warn(error);
  }
}

async function read(name, ask) {
  return database && settled(ask(database.transaction(name).objectStore(name)));
}

export const put = (name, record) => write(name, (store) => store.put(record));
export const remove = (name, id) => write(name, (store) => store.delete(id));
export const get = (name, id) => read(name, (store) => store.get(id));
export const getAll = async (name) => (await read(name, (store) => store.getAll())) ?? [];

// `crypto.randomUUID` is missing over plain HTTP.
export function newId() {
  return Array.from(crypto.getRandomValues(new Uint8Array(12)), (byte) => byte.toString(16).padStart(2, "0")).join("");
}
