# shellcheck shell=bash
# Installs what the apps and their linters need, once, and says so. Source it from the top of the repository.

readonly tools=$PWD/target/clients
mkdir -p "$tools"

# debian PACKAGE...
debian() {
  local package missing=() root=()
  for package; do
    [[ $(dpkg-query --show --showformat '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
      missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  if ! command -v apt-get >/dev/null; then
    echo "error: this needs Debian's or Ubuntu's ${missing[*]}. Run it on one of those, or in a container." >&2
    exit 1
  fi
  echo "Installing with apt-get: ${missing[*]}" >&2
  ((EUID == 0)) || root=(sudo)
  "${root[@]}" apt-get update -qq
  "${root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -qqy --no-install-recommends "${missing[@]}" >/dev/null
}

install_python() {
  local wanted=tests/clients/python/requirements.txt
  cmp -s "$wanted" "$tools/venv/requirements.txt" && return
  python3 -c 'import ensurepip' 2>/dev/null || debian python3-venv
  echo "Installing $wanted in $tools/venv" >&2
  python3 -m venv --clear "$tools/venv"
  "$tools/venv/bin/pip" install --quiet --disable-pip-version-check --requirement "$wanted"
  cp "$wanted" "$tools/venv/"
}

install_node() {
  local folder=tests/clients/node
  cmp -s "$folder/package-lock.json" "$folder/node_modules/installed-lock.json" && return
  command -v npm >/dev/null || debian npm
  echo "Installing $folder/package-lock.json in $folder/node_modules" >&2
  npm ci --prefix "$folder" --ignore-scripts --loglevel error >/dev/null
  cp "$folder/package-lock.json" "$folder/node_modules/installed-lock.json"
}

# Also compiles the app, which is its lint and type check.
install_java() {
  command -v javac >/dev/null || debian default-jdk-headless
  debian librabbitmq-client-java libslf4j-java
  local jars=/usr/share/java
  javac -Xlint:all -Werror -cp "$jars/amqp-client.jar" -d "$tools/classes" tests/clients/java/App.java
  export TEST_CLASSPATH=$tools/classes:$jars/amqp-client.jar:$jars/slf4j-api.jar:$jars/slf4j-simple.jar
}

# Maven only fetches the libraries. As above, compiling the app is its lint and type check.
install_spring() {
  local wanted=tests/clients/spring/pom.xml folder=$tools/spring
  command -v javac >/dev/null || debian default-jdk-headless
  if ! cmp -s "$wanted" "$folder/pom.xml"; then
    command -v mvn >/dev/null || debian maven
    echo "Installing $wanted in $folder" >&2
    rm -rf "$folder"
    mvn --batch-mode --quiet --file "$wanted" dependency:copy-dependencies -DoutputDirectory="$folder/jars"
    cp "$wanted" "$folder/"
  fi
  javac -Xlint:all -Werror -cp "$folder/jars/*" -d "$folder/classes" tests/clients/spring/*.java
  export TEST_SPRING_CLASSPATH="$folder/classes:$folder/jars/*"
}

install_php() {
  debian php-cli php-amqplib
}
